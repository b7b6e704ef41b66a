"""Implementations that keep the contracts, for real use. Import the component that you need."""

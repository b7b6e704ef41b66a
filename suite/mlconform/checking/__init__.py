"""What every contract's checks are written with."""

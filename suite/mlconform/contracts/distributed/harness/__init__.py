"""What the checks drive an adapter with, and judge its ranks by."""

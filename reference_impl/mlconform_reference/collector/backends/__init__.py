"""Where jobs run: in processes on this machine, or on those of a Dask cluster."""

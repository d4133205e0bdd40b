"""Any count matrix, as validated blocks of cells in memory, on disk or on Dask workers."""

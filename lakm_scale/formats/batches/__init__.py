"""Tables that are read as Arrow record batches: IPC files, Hugging Face data sets and lazy queries."""

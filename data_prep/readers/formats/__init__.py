"""The file formats that several readers share."""

"""Any supported file as rows and columns, with one reader for each format."""

"""Reading files as people save them, and writing files so that none is left half-written."""

"""The decoding methods, behind one interface: `method.Method`."""

"""The Python half of capture: Thunder's interpreter runs the function, and we note what it reads and writes."""

"""Pure functions from a record to text or HTML."""

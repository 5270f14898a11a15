"""Physical space: length units, pixel spacing and georeferencing."""

"""Linear brightness fits, `y = a * x + b`, where x is the image and y is the reference.

Nothing is re-exported here, so that `settings` can be imported without NumPy.
"""

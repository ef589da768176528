"""scikit-learn adapters for the functions of `pipeline`.

Importing scikit-learn takes over a second, so commands and workers never import this package.
"""

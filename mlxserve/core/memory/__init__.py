"""Divides one memory budget among all the models and servers of a user."""

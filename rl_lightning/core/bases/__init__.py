"""The classes that algorithms start from."""

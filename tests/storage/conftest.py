"""Stores are made from the same tiny clinic as in the tests of `prepare`."""

from ..ingest.conftest import _in_a_folder_of_its_own, clinic, picture, prepare  # noqa: F401

"""Follows the rows of a batch through code, to tell whether each row's result is the same in a smaller batch.

It accepts only the operations that it lists. Of any other it knows nothing, and says where that stands.
"""

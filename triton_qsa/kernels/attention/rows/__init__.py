"""The row path: one query at a time, with no plan. It is exact for any selection and any contents of the cache."""

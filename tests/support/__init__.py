"""Code that the tests share, one module for each job."""

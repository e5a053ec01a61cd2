"""Load tests.

Importing locust patches the whole process, so only `users`, `patterns` and `locustfile` do. locust
puts this folder first on sys.path while it loads the locustfile: name no module here after a
library.
"""

"""Load tests.

Importing locust patches the whole process, so only the modules that run under locust import it:
`users`, `patterns`, `locustfile`, `locust_main` and `compare.recorder`. locust puts this folder
first on sys.path while it loads the locustfile: name no module here after a library.
"""

"""bucketwheel compare: run an app under each paradigm, with the same load, and recommend one.

locust puts this folder first on sys.path to load `recorder`: name no module here after a library.
"""

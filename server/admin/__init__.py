"""The admin API: look into a running server, and steer it. It runs on the loop's thread.

This file imports nothing, so that only a server with a data folder pays for loading aiohttp.
"""

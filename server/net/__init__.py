"""Listening and accepting."""

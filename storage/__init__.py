"""The append-only log: lanes of opaque records that are appended, read back and settled.

`docs/storage-format.md` gives the bytes. Nothing here knows of AMQP.
"""

"""`python -m adamite check`: is adamite right, and fast, on this machine?"""

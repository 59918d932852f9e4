"""Inputs behind URLs. Bytes are read over HTTP; a store's own client lists and authorises."""

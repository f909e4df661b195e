"""The fault campaign. `test_campaign.py` says how to run it, and `campaign.py` how it goes."""

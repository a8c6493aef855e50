"""The reference GPT trainer. Its interface is the command line and the config keys, not these modules."""

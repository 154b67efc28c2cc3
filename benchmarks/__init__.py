"""Speed against peers, measured side by side. Run `make bench`."""

"""Each field method is one file that composes the shared parts. docs/published.md lists departures from the papers."""

"""The stock attention kernel for TND, and the order of requests that suits it."""

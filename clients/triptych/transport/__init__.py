"""Reaching Triton over gRPC or HTTP, blocking or not. Requests are gRPC's messages for both."""

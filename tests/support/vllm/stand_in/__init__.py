"""A platform for stock vLLM that needs no device and no compiled operator."""


def platform() -> str:
    return "stand_in.host.HostPlatform"

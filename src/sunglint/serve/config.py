"""The settings of Serve and its deployments, under Ray's names."""

from sunglint.serve._definition.settings import (
    BackpressureConfig,
    HTTPOptions,
    LoggingConfig,
    ProxyLocation,
)

__all__ = ["BackpressureConfig", "HTTPOptions", "LoggingConfig", "ProxyLocation"]

"""What the parts and monitoring share: which parts run, status files, alerts and redaction."""

from saltext.hotpath import _log_once as log_once

__all__ = ["log_once"]

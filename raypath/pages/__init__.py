"""The HTML pages: the study report and the case pages."""

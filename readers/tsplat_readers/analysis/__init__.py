"""Bootstrap intervals, shortcut audits and analyses of representations."""

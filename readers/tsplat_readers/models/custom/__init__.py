"""Users' own reader classes, stored as source code."""

"""What both models use to show results: plots, pictures, videos, tables and the HTML report."""

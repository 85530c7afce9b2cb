"""`report.html` and `compare`: reading experiment folders for conclusions. Nothing here runs their code."""

"""What is done with published engines: promotion, rollback, diff, import and the report page."""

"""What RL frameworks need besides the losses."""

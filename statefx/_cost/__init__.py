"""What work costs on a device, schedules of passes, and how plans reach lowering."""

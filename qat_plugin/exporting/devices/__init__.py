"""Files for one kind of device, judged by that device's own tool."""

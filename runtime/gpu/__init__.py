"""Running a Plan through wgpu: devices, the Runner, transfers and timing."""

"""Jobs that make settings, not pictures: tune, calibrate, distil and profile."""

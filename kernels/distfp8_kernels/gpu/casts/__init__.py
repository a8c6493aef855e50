"""From high precision to FP8: amax, scales, casts and transposes."""

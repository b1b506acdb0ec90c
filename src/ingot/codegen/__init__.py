"""From a Plan to C: each kernel becomes loops, the loops are scheduled, and all is printed."""

"""IBRNet (Wang et al. 2021) renders a view from the colours and features of the nearest photos."""

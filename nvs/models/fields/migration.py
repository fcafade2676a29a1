"""These tables map the names of settings and tensors in runs that nvs 0.1.0 stored to today's."""

# ruff: noqa: C408
# fmt: off
SETTINGS = dict(
    rays="num_rays", effort="samples_per_step", effort_doubles_after="samples_double_after", rate="lr",
    head_rate="mlp_lr", decay="weight_decay", warm_up_steps="warmup_steps", cooling_from="lr_decay_from",
    first_blur="init_blur", sharp_from="blur_until", patience_for_poses="pose_blur_scale", squares="multiscale_shares",
    guidance="depth_weight", guided_until="depth_until", swept_guides="dense_depth", soft_error="charbonnier_eps",
    stereo_weight="ncc_weight", surface_from="geometry_loss_from", rays_at_once="chunk_size", inner_share="box_share",
    near_share="near_scale", unfolded_by=None, pixels_per_step="step_in_pixels", shortest_step="min_step",
    first_alpha="init_alpha", faintest="min_weight", thinnest="occupancy_threshold", first_density="init_density",
    object_distortion="marching_distortion_weight", proposals="proposal_samples", samples="num_samples",
    padding="proposal_padding", distortion="distortion_weight", proposal_rest="proposal_period", entries="table_size",
    proposal_entries="proposal_table_size", proposal_finest="proposal_max_res", coarsest="min_res", finest="max_res",
    features="num_features", colour_widths="color_widths", colour_width="color_width", coarse="coarse_samples",
    fine="fine_samples", rising="coarse_to_fine", pulse="pulse_width", degree="sh_degree", variation="tv_weights",
    first_value="init_value", pruned_below="prune_threshold", base_gain="dc_gain", colour_components="color_components",
    sparsity="l1_weight", motion_cells="deform_res", motion_widths="deform_widths", stiffness="elastic_weight",
    transient_cells="transient_res", transient_entries="transient_table_size", transient_prices="transient_weights",
    least_doubt="beta_min", first_sharpness="init_sharpness", most_sharpness="max_sharpness", eikonal="eikonal_weight",
    curvature="curvature_weight",
)
TENSORS = dict(
    colour="color", colouring="decoder", judge="color_loss", stage="scene_box", outlook="ndc_transform", own="networks",
    risen="active_frequencies", horizon="max_time",
)

"""Which of the local behaviour tests also run on a Dask cluster.

`QUICK` always do. With `--on-cluster`, all those of `FILES` do, except the `LOCAL` ones.
"""

FILES = [
    "test_bombs",
    "test_code",
    "test_data",
    "test_failures",
    "test_keep",
    "test_loop",
    "test_loop_cases",
    "test_magic",
    "test_map",
    "test_memory_guard",
    "test_modules",
    "test_output",
    "test_random",
    "test_slips",
    "test_store",
    "test_torch",
]

QUICK = [
    "map_matches_the_builtin",
    "every_item_runs_exactly_once_when_chunks_are_cut",
    "slow_items_among_quick_ones_do_not_wait_for_each_other",
    "imap_yields_everything_before_a_failure",
    "one_bad_item_inside_a_large_chunk_is_singled_out",
    "spawn",
    "last_expression_is_a_list_by_rank",
    "out_binds_only_what_it_names",
    "ranks_agree_on_the_order_of_a_set",
    "a_crash_names_the_item_the_cause_and_the_line",
    "a_traceback_has_the_cells_lines_and_none_of_nbpars",
    "an_interrupted_map_keeps_its_finished_results",
    "output_is_live",
    "lines_are_whole_labelled_and_in_order",
    "output_before_a_crash_is_kept",
    "display_is_rich_and_in_order",
    "kept_names_stay_in_their_ranks_and_see_current_globals",
    "splitting_a_generator_is_mentioned_only_when_it_was_used",
    "helpers_aliases_and_submodules_from_other_cells",
    "changes_between_cells_are_seen",
    "a_process_over_the_budget_never_exists",
    "max_memory_names_the_worker_the_item_and_what_grew",
    "results_are_lazy_and_the_second_call_computes_nothing",
    "the_work_is_in_the_workers_and_the_effects_are_in_the_notebook",
    "only_the_last_temporary_travels",
    "a_seed_gives_the_same_draws_for_any_number_of_workers",
]

LOCAL = [
    # They need more ranks than the cluster has slots.
    "absurd_worker_counts_are_refused_at_once",
    "identical_failures_show_once",
    # They look at the kernel's own children, segments or container.
    "one_rank_fails_while_the_others_wait_for_it",
    "segments_are_reused_replaced_and_freed",
    "a_real_container",
    # A host has its own site-packages.
    "a_package_installed_mid_notebook",
    # The cases that it samples run there one by one.
    "a_sample_on_each_way_of_starting",
    # They write through.
    "memory_mapped_files_travel_by_path",
    "a_view_of_a_multiprocessing_array_writes_through",
    "hogwild",
    # On a cluster, each worker has new files.
    "a_crashed_worker_names_its_item_and_adds_no_files",
    "a_full_disk_stops_the_call_and_loses_nothing",
    # They are about pools and loaders, which stay on the notebook's machine.
    "results_asked_for_after_the_pool_has_ended",
    "what_an_initializer_sets_in_a_module_stays",
    "a_stock_dataloader_takes_the_results_as_its_dataset",
    "the_same_batches_as_the_stock_loader",
    "a_plain_loader_after_install_pickles_its_dataset_once",
    "shared_data_in_a_loaders_workers",
    "a_loaders_errors_and_crashes_surface",
    "twenty_epochs_stay_flat",
    "torch_spawn_raises_a_childs_error",
    "hugging_face_datasets_map",
    "torch_slips",
]


def is_selected(item, everything):
    name = item.originalname.removeprefix("test_")
    if item.path.stem not in FILES or "script" in item.fixturenames:
        return False
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    if "nbpar.share(np" in getattr(case, "setup", ""):
        return False
    return name not in LOCAL if everything else name in QUICK

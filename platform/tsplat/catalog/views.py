"""The views over the catalog's files, each after those that it reads. `{root}` is the workspace, as an SQL literal."""


def _select_active(table: str) -> str:
    """Return a subquery for the records of `table` that no other record supersedes."""
    return f"(FROM {table} WHERE record_id NOT IN (SELECT unnest(supersedes) FROM {table}))"


def _take_first(key: str) -> str:
    """Return a QUALIFY clause that selects the smallest record id for each value of `key`."""
    return f"QUALIFY record_id = min(record_id) OVER (PARTITION BY {key})"


_CURRENT_VERSIONS = "(SELECT (dataset, split, version) FROM splits)"

_DATASET_VIEWS = {
    "splits": f"""
        SELECT * EXCLUDE (supersedes, content_id) FROM {_select_active("split_records")} {_take_first("dataset")}""",
    "all_items": """
        SELECT dataset, split, version, item_id, position, context, candidates AS choices, label, group_id, source_id,
               meta, coalesce(labels, list_transform(range(len(candidates)), lambda index: index = label)) AS labels,
               samples, final_answers, step_ends, first_errors, record_id
        FROM item_rows JOIN split_records USING (record_id, split) WHERE NOT leaked""",
    "items": "SELECT * EXCLUDE (record_id) FROM all_items SEMI JOIN splits USING (record_id)",
    "candidates": """
        SELECT dataset, split, item_id, candidate, text, is_correct,
               coalesce(len(list_filter(samples, lambda sample: sample = candidate)), 1) AS n_samples, first_error
        FROM (SELECT dataset, split, item_id, samples, unnest(range(len(choices))) AS candidate,
                     unnest(choices) AS text, unnest(labels) AS is_correct, unnest(first_errors) AS first_error
              FROM items)""",
    # An earlier version's audit applies until the current version has its own, so an edit never removes an exclusion.
    "applicable_audits": f"""
        FROM (SELECT * EXCLUDE (supersedes), (dataset, split, version) NOT IN {_CURRENT_VERSIONS} AS outdated
              FROM {_select_active("audit_records")} SEMI JOIN splits USING (dataset, split))
        QUALIFY row_number() OVER (PARTITION BY dataset, split, rule, tokenizer_id
                                   ORDER BY outdated, if(outdated, record_id, '') DESC, record_id) = 1""",
    "audits": "SELECT * EXCLUDE (outdated) FROM applicable_audits WHERE NOT outdated",
    "verdicts": """
        SELECT dataset, bool_or(excluded) AS excluded,
               arg_max(rule, accuracy) FILTER (flagged AND split = 'test' AND NOT outdated) AS shortcut,
               max(accuracy) FILTER (flagged AND split = 'test' AND NOT outdated) AS shortcut_accuracy
        FROM applicable_audits GROUP BY dataset""",
    "current_overlap": f"""
        FROM {_select_active("overlap_records")}
        WHERE (donor, 'train', donor_version) IN {_CURRENT_VERSIONS}
          AND (donor_val_version IS NULL OR (donor, 'val', donor_val_version) IN {_CURRENT_VERSIONS})
          AND (target, 'test', target_version) IN {_CURRENT_VERSIONS}
        QUALIFY row_number() OVER (PARTITION BY donor, target ORDER BY shared_ranks IS NULL, record_id) = 1""",
    "overlap": "SELECT donor, target, n_items, n_shared FROM current_overlap",
}

_CACHE_VIEWS = {
    "shards": f"SELECT * EXCLUDE (supersedes) FROM {_select_active('shard_records')} WHERE path IS NOT NULL",
    "cached_items": f"""
        FROM (SELECT cache_id, unnest(item_ids) AS item_id, unnest(item_tokens) AS n_tokens,
                     unnest(item_bytes) AS bytes, path AS shard, record_id, finished_at FROM shards)
        {_take_first("cache_id, item_id")}""",
    "active_extraction_records": f"""
        FROM {_select_active("extraction_records")} WHERE extraction_id IS NOT NULL {_take_first("extraction_id")}""",
    # A request is outdated when the split's items have changed, and not when only labels have. `latest` is the
    # largest request for the current items or, if there is none, the largest for the version requested last.
    "requests": """
        WITH attempts AS (
            SELECT * EXCLUDE (supersedes),
                   (dataset, split, version) NOT IN (
                       SELECT (dataset, split, unnest(list_append(equivalent_versions, version))) FROM splits
                   ) AS outdated,
                   max(record_id) OVER (PARTITION BY model, cache_id, dataset, split, version) AS last_request
            FROM active_extraction_records)
        SELECT *, latest AND NOT outdated AS current FROM (
            SELECT * EXCLUDE (last_request),
                   (dataset, split) IN (SELECT (dataset, split) FROM splits) AND row_number() OVER (
                       PARTITION BY model, cache_id, dataset, split
                       ORDER BY outdated, if(outdated, last_request, '') DESC, n_items DESC, record_id DESC
                   ) = 1 AS latest
            FROM attempts)""",
    "all_extractions": """
        SELECT model, dataset, split, n_items, n_cached, n_tokens, bytes, n_cached = n_items AS complete,
               {root} || '/activations/' || cache_id AS path,
               requests.* EXCLUDE (model, dataset, split, n_items, item_ids, finished_at),
               CASE WHEN n_cached = n_items THEN greatest(finished_at, last_write) END AS finished_at
        FROM requests JOIN (
            SELECT extraction_id, count(shard) AS n_cached, coalesce(sum(n_tokens), 0)::BIGINT AS n_tokens,
                   coalesce(sum(bytes), 0)::BIGINT AS bytes, max(finished_at) AS last_write
            FROM (SELECT extraction_id, cache_id, unnest(item_ids) AS item_id FROM requests)
            LEFT JOIN cached_items USING (cache_id, item_id) GROUP BY extraction_id
        ) USING (extraction_id)""",
    "extractions": """
        SELECT * EXCLUDE (outdated, latest, current) FROM all_extractions WHERE current AND control IS NULL""",
}

_RUN_VIEWS = {
    # Until `train-grid` or `study` selects a cache for a model, the cache of its first run is used.
    "grids": f"""
        SELECT model, cache_id, record_id FROM (
            SELECT model, cache_id, record_id, 0 AS priority FROM {_select_active("grid_records")}
            UNION ALL
            SELECT model, grid_cache_id, record_id, if(variant = 'standard', 1, 2) FROM run_records)
        WHERE cache_id IS NOT NULL QUALIFY row_number() OVER (PARTITION BY model ORDER BY priority, record_id) = 1""",
    # A run is superseded when its donor has changed or when, on the same cache, its method has been trained by a
    # newer algorithm, on more items or for more epochs.
    "runs": f"""
        WITH attempts AS (
            SELECT * EXCLUDE (supersedes) REPLACE (coalesce(algorithm_version, 1) AS algorithm_version),
                   epochs * ceil(n_train / (config ->> '$.recipe.step_items')::BIGINT)::BIGINT AS n_steps,
                   error IS NULL AND list_has_all(
                       (SELECT list(concat_ws('/', dataset, split, version)) FROM splits), donor_versions) AS fresh
            FROM {_select_active("run_records")} WHERE run_id IS NOT NULL
            QUALIFY row_number() OVER (PARTITION BY run_id ORDER BY error IS NOT NULL, record_id) = 1)
        SELECT run_id, model, method, variant, donor, seed, n_train,
               CASE WHEN error IS NOT NULL THEN 'failed'
                    WHEN fresh
                     AND algorithm_version = max(algorithm_version) OVER (
                         PARTITION BY fresh, model, grid_cache_id, method, variant)
                     AND rank() OVER (PARTITION BY fresh, model, grid_cache_id, method, variant, donor
                         ORDER BY algorithm_version DESC, n_train DESC, n_val DESC, epochs DESC, config) = 1
                    THEN 'complete' ELSE 'superseded' END AS status,
               * EXCLUDE (run_id, model, method, variant, donor, seed, n_train)
        FROM attempts""",
    # Format 1 kept a donor's items in the metrics. `may_leak` marks those evaluations until a grid repeats them.
    "evaluations": f"""
        SELECT * EXCLUDE (supersedes, error) REPLACE (coalesce(left_out, []) AS left_out),
               n_items + coalesce(len(attempts.left_out), 0) AS n_sampled,
               (target, split, version) IN {_CURRENT_VERSIONS} AS fresh,
               attempts.left_out IS NULL AND split = 'test' AND (run_id, target) IN (
                   SELECT (run_id, target) FROM run_records JOIN overlap
                   ON list_contains(donors, overlap.donor) AND n_shared > 0) AS may_leak
        FROM {_select_active("evaluation_records")} AS attempts
        WHERE evaluation_id IS NOT NULL AND error IS NULL
        QUALIFY row_number() OVER (PARTITION BY evaluation_id ORDER BY attempts.left_out IS NULL, record_id) = 1""",
    "failures": """
        SELECT run_id, model, method, donor, seed, NULL AS target, error, host, finished_at FROM runs
        WHERE status = 'failed'
        UNION ALL
        SELECT run_id, model, method, donor, seed, target, failed.error, failed.host, failed.finished_at
        FROM (FROM evaluation_records WHERE error IS NOT NULL) AS failed
        ANTI JOIN (FROM evaluations WHERE NOT may_leak) USING (evaluation_id) JOIN runs USING (run_id)""",
    "all_scores": """
        SELECT run_id, target, split, item_id, candidate, score, p_correct, details, evaluation_id
        FROM score_rows JOIN evaluations USING (record_id, run_id)""",
    "current_evaluations": """
        FROM evaluations WHERE fresh AND split = 'test' AND NOT may_leak
        QUALIFY n_sampled = max(n_sampled) OVER (PARTITION BY run_id, target)""",
    "scores": "SELECT * EXCLUDE (evaluation_id) FROM all_scores SEMI JOIN current_evaluations USING (evaluation_id)",
    # Steps after the first error have no label.
    "step_scores": """
        SELECT run_id, target, item_id, candidate, step, score,
               CASE WHEN first_error = -1 OR step <= first_error THEN step = first_error END AS is_error,
               trim(solution[coalesce(step_ends[step], 0) + 1 : step_ends[step + 1]], chr(10)) AS text
        FROM (SELECT run_id, target, item_id, candidate, first_errors[candidate + 1] AS first_error,
                     choices[candidate + 1] AS solution, step_ends[candidate + 1] AS step_ends,
                     unnest(range(len(scored.step_scores))) AS step, unnest(scored.step_scores) AS score
              FROM (FROM score_rows JOIN current_evaluations USING (record_id, run_id)) AS scored
              JOIN (SELECT dataset AS target, * FROM items) USING (target, split, item_id))""",
    "all_results": """
        SELECT *, latest AND (grid_cache_id IS NULL OR (model, grid_cache_id) IN (SELECT (model, cache_id) FROM grids))
                  AS current
        FROM (
            SELECT run_id, model, method, variant, donor, seed, target, split, n_train, n_items, accuracy, ci_low,
                   ci_high, chance, CASE WHEN donor IS NOT NULL THEN NOT list_contains(donors, target) END AS is_ood,
                   list_has_any(list_append(donors, target), coalesce(excluded_sets, [])) AS excluded,
                   auc, brier, calibration_error, family, shortcut, shortcut_accuracy, n_ties, prompt, cache_id, epochs,
                   version AS target_version, evaluation_id, len(left_out) AS n_left_out, n_steps, train_accuracy,
                   algorithm_version, auc_ci_low, auc_ci_high, auprc, error_auprc, aurc, first_sample_accuracy,
                   oracle_accuracy, step_auc, step_auc_ci_low, step_auc_ci_high, step_f1, step_f1_ci_low,
                   step_f1_ci_high, first_error_accuracy, no_error_accuracy,
                   grid_cache_id, n_sampled, left_out, may_leak,
                   evaluations.fresh AND runs.fresh AND NOT may_leak AS fresh,
                   evaluations.fresh AND NOT may_leak AND status = 'complete' AND n_sampled = max(n_sampled) OVER (
                       PARTITION BY evaluations.fresh, may_leak, status, model, grid_cache_id, method, variant, donor,
                                    target, split) AS latest
            FROM evaluations JOIN runs USING (run_id)
            LEFT JOIN (SELECT DISTINCT dataset AS target, family FROM splits) USING (target)
            LEFT JOIN (SELECT dataset AS target, shortcut, shortcut_accuracy FROM verdicts) USING (target)
            CROSS JOIN (SELECT list(dataset) AS excluded_sets FROM verdicts WHERE excluded))""",
    "results": """
        SELECT * EXCLUDE (variant, split, grid_cache_id, n_sampled, left_out, may_leak, fresh, latest, current)
        FROM all_results WHERE current AND split = 'test' AND variant = 'standard'""",
    # A measurement that reads other methods' runs records their algorithm versions, and the newest is used.
    "all_measures": f"""
        SELECT * EXCLUDE (supersedes) FROM (FROM measure_records {_take_first("measure_id")})
        WHERE (target, 'test', version) IN {_CURRENT_VERSIONS}
          AND (run_id IS NULL OR run_id IN (SELECT run_id FROM runs WHERE fresh))
        QUALIFY rank() OVER (PARTITION BY analysis, model, cache_id, run_id, target
                             ORDER BY coalesce(figures['three-stream-plus version'], 1) DESC,
                                      coalesce(figures['probe version'], 1) DESC, n_items DESC) = 1""",
    "measures": "FROM all_measures SEMI JOIN grids USING (model, cache_id)",
}

TRANSFER_VIEWS = {
    # A baseline has no donor. It is repeated for each donor, on the items that the donor's runs were scored on.
    "transfer_by_target": """
        WITH shown AS MATERIALIZED (FROM results),
        donor_targets AS (
            SELECT model, pairs.donor, pairs.target, is_ood, donor_sample_size,
                   coalesce(max(n_shared), 0) > 0 AS has_overlap,
                   list_distinct(flatten(list(shared_ranks))) AS shared_ranks
            FROM (SELECT model, donor, target, coalesce(is_ood, true) AS is_ood,
                         max(n_items + n_left_out) AS donor_sample_size
                  FROM shown GROUP BY model, donor, target, is_ood
                  QUALIFY donor IS NOT NULL OR count(donor) OVER (PARTITION BY model) = 0) AS pairs
            LEFT JOIN current_overlap ON current_overlap.target = pairs.target
                                     AND list_contains(string_split(pairs.donor, '+'), current_overlap.donor)
            GROUP BY ALL),
        baselines AS (
            SELECT *, list_filter(shared_ranks, lambda rank: rank < sample_size) AS dropped FROM (
                SELECT *, if(outcomes IS NULL, n_items, least(n_items, donor_sample_size)) AS sample_size
                FROM (SELECT * EXCLUDE (donor, is_ood) FROM shown WHERE donor IS NULL)
                JOIN donor_targets USING (model, target)
                JOIN (SELECT evaluation_id, outcomes FROM evaluations) USING (evaluation_id)))
        SELECT *, target IN (SELECT dataset FROM verdicts WHERE excluded) AS target_excluded FROM (
            SELECT model, donor, method, seed, target, family, is_ood, n_items, accuracy, evaluation_id
            FROM shown WHERE donor IS NOT NULL
            UNION ALL
            SELECT model, donor, method, seed, target, family, is_ood, sample_size - len(dropped),
                   CASE WHEN NOT has_overlap AND sample_size = n_items THEN accuracy
                        WHEN NOT has_overlap OR len(shared_ranks) > 0 THEN
                            (len(replace(outcomes[:sample_size], '0', ''))
                             - len(list_filter(dropped, lambda rank: outcomes[rank + 1] = '1')))
                            / nullif(sample_size - len(dropped), 0)
                   END, evaluation_id
            FROM baselines)""",
    # A mean is NULL if any of its terms is, since a mean over the others would look complete.
    "transfer": """
        WITH terms AS (
            SELECT model, donor, method, seed,
                   list(accuracy ORDER BY target) FILTER (NOT is_ood) AS seen,
                   list(accuracy ORDER BY target) FILTER (is_ood AND in_means) AS unseen,
                   list(accuracy ORDER BY target) FILTER (in_means) AS both_kinds,
                   coalesce(list(target ORDER BY target) FILTER (is_ood AND in_means), []) AS targets
            FROM (SELECT *, NOT target_excluded AND family != 'other' AS in_means FROM transfer_by_target)
            WHERE n_items > 0 AND family NOT IN ('statements', 'answers') GROUP BY ALL)
        SELECT model, donor, method, seed,
               CASE WHEN list_count(seen) = len(seen) THEN list_avg(seen) END AS id_accuracy,
               CASE WHEN list_count(unseen) = len(unseen) THEN list_avg(unseen) END AS ood_accuracy,
               len(targets) AS n_targets, targets,
               CASE WHEN list_count(both_kinds) = len(both_kinds) THEN list_avg(both_kinds) END AS mean_accuracy,
               list_has_any(coalesce(string_split(donor, '+'), []),
                            (SELECT coalesce(list(dataset), []) FROM verdicts WHERE excluded)) AS excluded
        FROM terms""",
}

VIEWS = _DATASET_VIEWS | _CACHE_VIEWS | _RUN_VIEWS | TRANSFER_VIEWS

MATERIALIZED_VIEWS = {"splits", "verdicts", "current_overlap", "grids", "runs", "evaluations", "results"}
"""Small views that many others read. For one query they become tables, so that DuckDB plans and runs each once."""

-- Run once, in the template of every database. docs/postgres.md lists what it protects.
-- `agent` runs all queries. Each database has an owner, one of the `loaders`, that runs its dump.
CREATE ROLE agent LOGIN BYPASSRLS;
CREATE ROLE loaders;
GRANT SET ON PARAMETER session_replication_role TO loaders;
REVOKE ALL ON DATABASE postgres, template1 FROM PUBLIC;

-- What we add to a database goes here. restrict.sql makes "random" ids from this sequence.
CREATE SCHEMA "sql-env";
CREATE SEQUENCE "sql-env".ids;
GRANT USAGE ON SCHEMA "sql-env" TO loaders;
GRANT ALL ON SEQUENCE "sql-env".ids TO PUBLIC;

DO $$
DECLARE
    found record;
BEGIN
    FOR found IN
        SELECT oid::regprocedure AS name, provolatile <> 'v'
            OR proname IN ('nextval', 'currval', 'lastval', 'setval', 'set_config', 'setseed',
                'random', 'pg_sequence_last_value') AS is_for_loaders
        FROM pg_proc
        WHERE proacl IS NULL
            AND prorettype NOT IN ('trigger'::regtype, 'language_handler'::regtype)
            AND (
                provolatile = 'v'
                OR proname ~ '^(pg_|has_|txid_|lo_|to_reg|inet_(client|server)_|mxid_)'
                OR proname ~ '_to_xml|_description$|^current_setting$'
                OR (proname, proargtypes[0]) = ('age', 'xid'::regtype::oid)
            )
            -- These are harmless, or read only the stopped clock.
            AND proname NOT IN ('clock_timestamp', 'timeofday', 'plpgsql_validator', 'pg_typeof',
                'pg_size_pretty', 'pg_size_bytes', 'pg_collation_for', 'pg_input_is_valid')
            -- The open views of information_schema call these.
            AND proname NOT IN ('pg_has_role', 'pg_get_expr', 'pg_my_temp_schema',
                'pg_is_other_temp_schema', 'pg_relation_is_updatable', 'pg_column_is_updatable',
                'has_schema_privilege', 'has_table_privilege', 'has_column_privilege',
                'has_any_column_privilege')
    LOOP
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', found.name);
        IF found.is_for_loaders THEN
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO loaders', found.name);
        END IF;
    END LOOP;

    FOR found IN
        SELECT oid::regclass AS name FROM pg_class
        WHERE relkind IN ('r', 'v') AND has_any_column_privilege('public', oid, 'SELECT')
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM PUBLIC', found.name);
        EXECUTE format('GRANT SELECT ON %s TO loaders', found.name);
    END LOOP;

    -- A translated gold may call this aggregate, which PostgreSQL has from version 16.
    IF to_regproc('any_value') IS NULL THEN
        CREATE FUNCTION pg_catalog.any_value_transfn(anyelement, anyelement) RETURNS anyelement
            LANGUAGE sql IMMUTABLE STRICT AS 'SELECT $1';
        CREATE AGGREGATE pg_catalog.any_value(anyelement)
            (SFUNC = any_value_transfn, STYPE = anyelement);
    END IF;
END
$$;

-- They show only the task's own tables, since every task's data has a database to itself.
GRANT SELECT ON information_schema.schemata, information_schema.tables,
    information_schema.columns, information_schema.key_column_usage TO agent;

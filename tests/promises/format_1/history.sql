-- A history store as Sunglint 0.1.0 wrote it, but for its paths and host name. Never change it.
PRAGMA user_version = 1;
PRAGMA journal_mode = WAL;
BEGIN TRANSACTION;
CREATE TABLE actors (
    actor_id PRIMARY KEY, at REAL, state TEXT, class_name TEXT, job_id, definition_id, name TEXT,
    namespace TEXT, is_detached INTEGER, num_restarts INTEGER, worker_id, death_cause TEXT
) WITHOUT ROWID;
INSERT INTO "actors" VALUES(2199023255562,1.79858298813287138936e+09,'DEAD','Till',2,2199023255561,'till','shop',0,0,5,'The actor Till named ''till'' (000002000000000a) is dead: it was ended by kill().');
INSERT INTO "actors" VALUES(2199023255574,1.79858300195531725877e+09,'DEAD','SharingCoordinator',2,2199023255573,'data-sharing','sunglint',1,0,8,'The actor SharingCoordinator named ''data-sharing'' (0000020000000016) is dead: the session ended, because the program that started it has ended.');
INSERT INTO "actors" VALUES(2199023255589,1.79858299848631787297e+09,'DEAD','TrainWorker',2,2199023255588,NULL,'37158e4181b74f365252ba6b012254f1',0,0,9,'The actor TrainWorker (0000020000000025) is dead: its worker (pid 15202) was killed by SIGKILL.');
INSERT INTO "actors" VALUES(2199023255606,1.79858299869543480876e+09,'DEAD','TrainWorker',2,2199023255605,NULL,'37158e4181b74f365252ba6b012254f1',0,0,10,'The actor TrainWorker (0000020000000036) is dead: it was ended by kill().');
INSERT INTO "actors" VALUES(2199023255616,1.79858300195063090321e+09,'DEAD','ServeController',2,2199023255615,'SERVE_CONTROLLER','sunglint.serve',1,0,11,'The actor ServeController named ''SERVE_CONTROLLER'' (0000020000000040) is dead: it was ended by kill().');
INSERT INTO "actors" VALUES(12094627905539,1.7985830019455201626e+09,'DEAD','ServeIngress',2,12094627905538,'0000020000000040:ingress-940b81e0','sunglint.serve',1,0,12,'The actor ServeIngress named ''0000020000000040:ingress-940b81e0'' (00000b0000000003) is dead: it was ended by kill().');
INSERT INTO "actors" VALUES(12094627905551,1.79858300178328514096e+09,'DEAD','ServeReplica',2,12094627905550,'0000020000000040:Price#1','sunglint.serve',1,0,13,'The actor ServeReplica named ''0000020000000040:Price#1'' (00000b000000000f) is dead: it was ended by kill().');
CREATE TABLE attempts (
    task_id, attempt_number INTEGER, definition_id, state TEXT, parent_task_id, actor_id, worker_id,
    submitted_at REAL, ready_at REAL, dispatched_at REAL, started_at REAL, ended_at REAL,
    error_type TEXT, error_message TEXT,
    PRIMARY KEY (task_id, attempt_number)
) WITHOUT ROWID;
INSERT INTO "attempts" VALUES(2199023255555,0,2199023255554,'FINISHED',NULL,NULL,3,1.7985829879581470489e+09,1.7985829879581470489e+09,1.7985829879581470489e+09,1.79858298800973367688e+09,1.79858298801690411573e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255556,0,2199023255554,'FINISHED',NULL,NULL,4,1.7985829879581470489e+09,1.7985829879581470489e+09,1.7985829879581470489e+09,1.79858298804371309282e+09,1.79858298805281591418e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255559,0,2199023255558,'FAILED',NULL,NULL,4,1.79858298805870747564e+09,1.79858298805870747564e+09,1.79858298805870747564e+09,1.79858298805909466743e+09,1.79858298806357789038e+09,'TASK_EXECUTION_EXCEPTION','broken() failed (pid=14920):
Traceback (most recent call last):
  File "/shop/shop.py", line 17, in broken
    raise ValueError("no such fruit")
ValueError: no such fruit');
INSERT INTO "attempts" VALUES(2199023255559,1,2199023255558,'FAILED',NULL,NULL,4,1.79858298808444309231e+09,1.79858298808444309231e+09,1.79858298808444309231e+09,1.79858298809265041351e+09,1.79858298809266924861e+09,'TASK_EXECUTION_EXCEPTION','broken() failed (pid=14920):
Traceback (most recent call last):
  File "/shop/shop.py", line 17, in broken
    raise ValueError("no such fruit")
ValueError: no such fruit');
INSERT INTO "attempts" VALUES(2199023255562,0,2199023255561,'FINISHED',NULL,2199023255562,5,1.79858298809674239156e+09,1.79858298809674239156e+09,1.79858298809674239156e+09,1.79858298812429976461e+09,1.79858298812789034839e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255564,0,2199023255563,'FINISHED',NULL,2199023255562,5,1.79858298810586476326e+09,1.79858298810586476326e+09,1.79858298812807583804e+09,1.79858298812828302387e+09,1.7985829881283922195e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255568,0,2199023255567,'FINISHED',NULL,NULL,6,1.79858299079793667795e+09,1.79858299079793667795e+09,1.79858299079793667795e+09,1.7985829957797489166e+09,1.79858299584130883219e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255570,0,2199023255567,'FINISHED',NULL,NULL,7,1.79858299082098722454e+09,1.79858299082098722454e+09,1.79858299082098722454e+09,1.7985829958667240143e+09,1.79858299595215845104e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255589,0,2199023255588,'FINISHED',NULL,2199023255589,9,1.79858299768752622599e+09,1.79858299768752622599e+09,1.79858299768752622599e+09,1.79858299829873490328e+09,1.7985829982992572784e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255591,0,2199023255590,'FINISHED',NULL,2199023255589,9,1.79858299768752622599e+09,1.79858299768752622599e+09,1.79858299829934620856e+09,1.79858299829948616033e+09,1.79858299830377554896e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255593,0,2199023255592,'FINISHED',NULL,2199023255589,9,1798582998.30686,1798582998.30686,1798582998.30686,1.7985829983075356484e+09,1.79858299831733536725e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255595,0,2199023255594,'FAILED',NULL,2199023255589,9,1.79858299832234168054e+09,1.79858299832234168054e+09,1.79858299832234168054e+09,1.79858299832234168054e+09,1.79858299848631787297e+09,'ACTOR_DIED','The actor TrainWorker (0000020000000025) is dead: its worker (pid 15202) was killed by SIGKILL.');
INSERT INTO "attempts" VALUES(2199023255606,0,2199023255605,'FINISHED',NULL,2199023255606,10,1.798582998518863678e+09,1.798582998518863678e+09,1.798582998518863678e+09,1.79858299854888272284e+09,1.79858299855058050148e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255607,0,2199023255590,'FINISHED',NULL,2199023255606,10,1.798582998518863678e+09,1.798582998518863678e+09,1.79858299855071616176e+09,1.79858299855114197726e+09,1.79858299855214381216e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255608,0,2199023255592,'FINISHED',NULL,2199023255606,10,1.79858299855349326136e+09,1.79858299855349326136e+09,1.79858299855349326136e+09,1.7985829985558130741e+09,1.79858299859523057939e+09,NULL,NULL);
INSERT INTO "attempts" VALUES(2199023255609,0,2199023255594,'FINISHED',NULL,2199023255606,10,1.79858299859745955464e+09,1.79858299859745955464e+09,1.79858299859745955464e+09,1.79858299859971022607e+09,1.79858299869247913356e+09,NULL,NULL);
CREATE TABLE definitions (
    definition_id PRIMARY KEY, type TEXT, name TEXT, func_or_class_name TEXT, job_id,
    required_resources TEXT, label_selector TEXT, fallback_strategy TEXT, placement_group_id,
    runtime_env TEXT
) WITHOUT ROWID;
INSERT INTO "definitions" VALUES(2199023255554,'NORMAL_TASK','square','square',2,'{"CPU":1.0}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255558,'NORMAL_TASK','broken','broken',2,'{"CPU":1.0}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255561,'ACTOR_CREATION_TASK','Till.__init__','Till.__init__',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255563,'ACTOR_TASK','Till.ring','Till.ring',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255567,'NORMAL_TASK','ReadRange->Filter(<lambda>)','run_task',2,'{"CPU":1.0}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255573,'ACTOR_CREATION_TASK','SharingCoordinator.__init__','SharingCoordinator.__init__',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255588,'ACTOR_CREATION_TASK','TrainWorker.__init__','TrainWorker.__init__',2,'{"CPU":1.0}','{}','[]',2199023255585,'{}');
INSERT INTO "definitions" VALUES(2199023255590,'ACTOR_TASK','TrainWorker.locate','TrainWorker.locate',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255592,'ACTOR_TASK','TrainWorker.join','TrainWorker.join',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255594,'ACTOR_TASK','TrainWorker.train','TrainWorker.train',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(2199023255605,'ACTOR_CREATION_TASK','TrainWorker.__init__','TrainWorker.__init__',2,'{"CPU":1.0}','{}','[]',2199023255603,'{}');
INSERT INTO "definitions" VALUES(2199023255615,'ACTOR_CREATION_TASK','ServeController.__init__','ServeController.__init__',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(12094627905538,'ACTOR_CREATION_TASK','ServeIngress.__init__','ServeIngress.__init__',2,'{}','{}','[]',NULL,'{}');
INSERT INTO "definitions" VALUES(12094627905550,'ACTOR_CREATION_TASK','ServeReplica.__init__','ServeReplica.__init__',2,'{"CPU":1.0}','{}','[]',NULL,'{}');
CREATE TABLE durations (
    definition_id, bucket INTEGER, total INTEGER, PRIMARY KEY (definition_id, bucket)
) WITHOUT ROWID;
INSERT INTO "durations" VALUES(2199023255554,-247,1);
INSERT INTO "durations" VALUES(2199023255554,-235,1);
INSERT INTO "durations" VALUES(2199023255561,-281,1);
INSERT INTO "durations" VALUES(2199023255563,-456,1);
INSERT INTO "durations" VALUES(2199023255567,-139,1);
INSERT INTO "durations" VALUES(2199023255567,-123,1);
INSERT INTO "durations" VALUES(2199023255588,-378,1);
INSERT INTO "durations" VALUES(2199023255590,-345,1);
INSERT INTO "durations" VALUES(2199023255590,-273,1);
INSERT INTO "durations" VALUES(2199023255592,-231,1);
INSERT INTO "durations" VALUES(2199023255592,-162,1);
INSERT INTO "durations" VALUES(2199023255594,-119,1);
INSERT INTO "durations" VALUES(2199023255605,-319,1);
CREATE TABLE ended_counts (
    definition_id, state TEXT, total INTEGER, dropped INTEGER,
    PRIMARY KEY (definition_id, state)
) WITHOUT ROWID;
INSERT INTO "ended_counts" VALUES(2199023255554,'FINISHED',2,0);
INSERT INTO "ended_counts" VALUES(2199023255558,'FAILED',2,0);
INSERT INTO "ended_counts" VALUES(2199023255561,'FINISHED',1,0);
INSERT INTO "ended_counts" VALUES(2199023255563,'FINISHED',1,0);
INSERT INTO "ended_counts" VALUES(2199023255567,'FINISHED',2,0);
INSERT INTO "ended_counts" VALUES(2199023255588,'FINISHED',1,0);
INSERT INTO "ended_counts" VALUES(2199023255590,'FINISHED',2,0);
INSERT INTO "ended_counts" VALUES(2199023255592,'FINISHED',2,0);
INSERT INTO "ended_counts" VALUES(2199023255594,'FAILED',1,0);
INSERT INTO "ended_counts" VALUES(2199023255594,'FINISHED',1,0);
INSERT INTO "ended_counts" VALUES(2199023255605,'FINISHED',1,0);
CREATE TABLE jobs (
    job_id PRIMARY KEY, at REAL, status TEXT, started_at REAL, entrypoint TEXT,
    driver_pid INTEGER, namespace TEXT, message TEXT
) WITHOUT ROWID;
INSERT INTO "jobs" VALUES(2,1.79858300195531725877e+09,'SUCCEEDED',1.79858298793380713461e+09,'shop.py',14825,'37158e4181b74f365252ba6b012254f1',NULL);
CREATE TABLE library_events (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT, subject TEXT, sequence INTEGER, at REAL, fields TEXT,
    UNIQUE (subject, sequence)
);
INSERT INTO "library_events" VALUES(1,'data.state','dataset_3d96ace12d49',0,1.798582990708814621e+09,'{"name":"odd","state":"RUNNING","started_at":1798582990.7087157,"wall_s":0.000024076000045170076,"consumer_s":0.0,"memory_budget":134217728,"label_selector":{},"operators":[],"error":null,"node_labels":{},"slowest":null,"job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(2,'data.progress','dataset_3d96ace12d49',1,1.79858299181507039071e+09,'{"name":"odd","state":"RUNNING","started_at":1798582990.7087157,"wall_s":1.1061873009998635,"consumer_s":0.0,"memory_budget":134217728,"label_selector":{},"operators":[{"name":"ReadRange->Filter(<lambda>)","inputs":[],"finished":false,"writes":false,"rows_in":0,"rows_out":0,"rows_expected":null,"bytes_out":0,"blocks_out":0,"tasks_expected":2,"tasks_in_flight":2,"tasks_done":0,"retries":0,"errored_tasks":0,"actors":0,"peak_actors":0,"wall_s":0,"busy_s":0,"cpu_s":0,"slowest_task_s":0,"step_s":[["ReadRange",0.0],["Filter(<lambda>)",0.0]],"step_rows":[0,0],"held_back_s":0,"held_bytes":0,"peak_held_bytes":0,"tasks_by_node":{}}],"error":null,"node_labels":{},"slowest":null,"job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(3,'data.progress','dataset_3d96ace12d49',2,1.79858299282059335712e+09,'{"name":"odd","state":"RUNNING","started_at":1798582990.7087157,"wall_s":2.111716460000025,"consumer_s":0.0,"memory_budget":134217728,"label_selector":{},"operators":[{"name":"ReadRange->Filter(<lambda>)","inputs":[],"finished":false,"writes":false,"rows_in":0,"rows_out":0,"rows_expected":null,"bytes_out":0,"blocks_out":0,"tasks_expected":2,"tasks_in_flight":2,"tasks_done":0,"retries":0,"errored_tasks":0,"actors":0,"peak_actors":0,"wall_s":0,"busy_s":0,"cpu_s":0,"slowest_task_s":0,"step_s":[["ReadRange",0.0],["Filter(<lambda>)",0.0]],"step_rows":[0,0],"held_back_s":0,"held_bytes":0,"peak_held_bytes":0,"tasks_by_node":{}}],"error":null,"node_labels":{},"slowest":null,"job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(4,'data.progress','dataset_3d96ace12d49',3,1.79858299382296156878e+09,'{"name":"odd","state":"RUNNING","started_at":1798582990.7087157,"wall_s":3.1140858239996305,"consumer_s":0.0,"memory_budget":134217728,"label_selector":{},"operators":[{"name":"ReadRange->Filter(<lambda>)","inputs":[],"finished":false,"writes":false,"rows_in":0,"rows_out":0,"rows_expected":null,"bytes_out":0,"blocks_out":0,"tasks_expected":2,"tasks_in_flight":2,"tasks_done":0,"retries":0,"errored_tasks":0,"actors":0,"peak_actors":0,"wall_s":0,"busy_s":0,"cpu_s":0,"slowest_task_s":0,"step_s":[["ReadRange",0.0],["Filter(<lambda>)",0.0]],"step_rows":[0,0],"held_back_s":0,"held_bytes":0,"peak_held_bytes":0,"tasks_by_node":{}}],"error":null,"node_labels":{},"slowest":null,"job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(5,'data.progress','dataset_3d96ace12d49',4,1.79858299482361745831e+09,'{"name":"odd","state":"RUNNING","started_at":1798582990.7087157,"wall_s":4.11472628599995,"consumer_s":0.0,"memory_budget":134217728,"label_selector":{},"operators":[{"name":"ReadRange->Filter(<lambda>)","inputs":[],"finished":false,"writes":false,"rows_in":0,"rows_out":0,"rows_expected":null,"bytes_out":0,"blocks_out":0,"tasks_expected":2,"tasks_in_flight":2,"tasks_done":0,"retries":0,"errored_tasks":0,"actors":0,"peak_actors":0,"wall_s":0,"busy_s":0,"cpu_s":0,"slowest_task_s":0,"step_s":[["ReadRange",0.0],["Filter(<lambda>)",0.0]],"step_rows":[0,0],"held_back_s":0,"held_bytes":0,"peak_held_bytes":0,"tasks_by_node":{}}],"error":null,"node_labels":{},"slowest":null,"job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(6,'data.progress','dataset_3d96ace12d49',5,1.79858299582469844824e+09,'{"name":"odd","state":"RUNNING","started_at":1798582990.7087157,"wall_s":5.115806999999677,"consumer_s":0.0,"memory_budget":134217728,"label_selector":{},"operators":[{"name":"ReadRange->Filter(<lambda>)","inputs":[],"finished":false,"writes":false,"rows_in":0,"rows_out":0,"rows_expected":null,"bytes_out":0,"blocks_out":0,"tasks_expected":2,"tasks_in_flight":2,"tasks_done":0,"retries":0,"errored_tasks":0,"actors":0,"peak_actors":0,"wall_s":0,"busy_s":0,"cpu_s":0,"slowest_task_s":0,"step_s":[["ReadRange",0.0],["Filter(<lambda>)",0.0]],"step_rows":[0,0],"held_back_s":0,"held_bytes":0,"peak_held_bytes":0,"tasks_by_node":{}}],"error":null,"node_labels":{},"slowest":null,"job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(7,'data.progress','dataset_3d96ace12d49',6,1.79858299759133219725e+09,'{"name":"odd","state":"RUNNING","started_at":1798582990.7087157,"wall_s":6.882312388999708,"consumer_s":1.7192789109999467,"memory_budget":134217728,"label_selector":{},"operators":[{"name":"ReadRange->Filter(<lambda>)","inputs":[],"finished":false,"writes":false,"rows_in":0,"rows_out":2,"rows_expected":null,"bytes_out":16,"blocks_out":1,"tasks_expected":2,"tasks_in_flight":1,"tasks_done":1,"retries":0,"errored_tasks":0,"actors":0,"peak_actors":0,"wall_s":5.050018327000089,"busy_s":0.0464731799997935,"cpu_s":0.011072483000000001,"slowest_task_s":0.0464731799997935,"step_s":[["ReadRange",0.03632818200003385],["Filter(<lambda>)",0.010144997999759653]],"step_rows":[5,2],"held_back_s":0,"held_bytes":0,"peak_held_bytes":16,"tasks_by_node":{"0000000000000001":1}}],"error":null,"node_labels":{"0000000000000001":{"zone":"a","ray.io/node-id":"0000000000000001"}},"slowest":"ReadRange->Filter(<lambda>)","job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(8,'data.state','dataset_3d96ace12d49',7,1.79858299759945464138e+09,'{"name":"odd","state":"FINISHED","started_at":1798582990.7087157,"wall_s":6.8906431179998435,"consumer_s":1.724418809999861,"memory_budget":134217728,"label_selector":{},"operators":[{"name":"ReadRange->Filter(<lambda>)","inputs":[],"finished":true,"writes":false,"rows_in":0,"rows_out":5,"rows_expected":null,"bytes_out":40,"blocks_out":2,"tasks_expected":2,"tasks_in_flight":0,"tasks_done":2,"retries":0,"errored_tasks":0,"actors":0,"peak_actors":0,"wall_s":6.798676329000045,"busy_s":0.11603050999974585,"cpu_s":0.02188628,"slowest_task_s":0.06955732999995234,"step_s":[["ReadRange",0.08991467699979694],["Filter(<lambda>)",0.026115832999948907]],"step_rows":[10,5],"held_back_s":0,"held_bytes":0,"peak_held_bytes":24,"tasks_by_node":{"0000000000000001":2}}],"error":null,"node_labels":{"0000000000000001":{"zone":"a","ray.io/node-id":"0000000000000001"}},"slowest":"ReadRange->Filter(<lambda>)","job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(9,'train.run','465b7f89b797a2c1e3d069913d7918a5',0,1.79858299765882563591e+09,'{"attempt":1,"run_id":"465b7f89b797a2c1e3d069913d7918a5","name":"fruit","path":"/shop/runs/fruit","job_id":"0000000000000002"}');
INSERT INTO "library_events" VALUES(10,'train.state','465b7f89b797a2c1e3d069913d7918a5',1,1.79858299765882563591e+09,'{"attempt":1,"state":"INITIALIZING","reason":null,"fault":null}');
INSERT INTO "library_events" VALUES(11,'train.state','465b7f89b797a2c1e3d069913d7918a5',2,1.79858299766574454307e+09,'{"attempt":1,"state":"SCHEDULING","reason":null,"fault":null}');
INSERT INTO "library_events" VALUES(12,'train.attempt','465b7f89b797a2c1e3d069913d7918a5',3,1.79858299832031416892e+09,'{"attempt":1,"workers":[{"actor_id":"0000020000000025","node_id":"0000000000000001","pid":15202}]}');
INSERT INTO "library_events" VALUES(13,'train.state','465b7f89b797a2c1e3d069913d7918a5',4,1.79858299832118916508e+09,'{"attempt":1,"state":"RUNNING","reason":null,"fault":null}');
INSERT INTO "library_events" VALUES(14,'train.report','465b7f89b797a2c1e3d069913d7918a5',5,1.79858299842721486086e+09,'{"attempt":1,"metrics":{"loss":0.5},"checkpoint":"step-1"}');
INSERT INTO "library_events" VALUES(15,'train.report','465b7f89b797a2c1e3d069913d7918a5',6,1.79858299846836471556e+09,'{"attempt":1,"metrics":{"loss":0.25},"checkpoint":"step-2"}');
INSERT INTO "library_events" VALUES(16,'train.failure','465b7f89b797a2c1e3d069913d7918a5',7,1.79858299849018430705e+09,'{"attempt":1,"fault":{"kind":"system","detail":"SIGKILL","ranks":[0]},"error":"Rank 0 died. The actor TrainWorker (0000020000000025) is dead: its worker (pid 15202) was killed by SIGKILL.\nThe fault lies with the system (SIGKILL)."}');
INSERT INTO "library_events" VALUES(17,'train.state','465b7f89b797a2c1e3d069913d7918a5',8,1.79858299849041342738e+09,'{"attempt":1,"state":"RESTARTING","reason":"Rank 0 died. The actor TrainWorker (0000020000000025) is dead: its worker (pid 15202) was killed by SIGKILL.","fault":{"kind":"system","detail":"SIGKILL","ranks":[0]}}');
INSERT INTO "library_events" VALUES(18,'train.progress','465b7f89b797a2c1e3d069913d7918a5',9,1798582998.49217,'{"attempt":1,"goodput":0.017937737232696826,"productive_s":0.014952915999856486,"lost_s":0.023806420000255457,"elapsed_s":0.8336010170000918,"steps":2,"step_s":{"0":0.007476457999928243},"longest_step_s":{"0":0.010587705000034475}}');
INSERT INTO "library_events" VALUES(19,'train.state','465b7f89b797a2c1e3d069913d7918a5',10,1.7985829985091090202e+09,'{"attempt":2,"state":"SCHEDULING","reason":null,"fault":null}');
INSERT INTO "library_events" VALUES(20,'train.attempt','465b7f89b797a2c1e3d069913d7918a5',11,1.79858299859562492366e+09,'{"attempt":2,"workers":[{"actor_id":"0000020000000036","node_id":"0000000000000001","pid":15217}]}');
INSERT INTO "library_events" VALUES(21,'train.state','465b7f89b797a2c1e3d069913d7918a5',12,1.79858299860061788557e+09,'{"attempt":2,"state":"RUNNING","reason":null,"fault":null}');
INSERT INTO "library_events" VALUES(22,'train.report','465b7f89b797a2c1e3d069913d7918a5',13,1.79858299867378091819e+09,'{"attempt":2,"metrics":{"loss":0.125},"checkpoint":"step-3"}');
INSERT INTO "library_events" VALUES(23,'train.state','465b7f89b797a2c1e3d069913d7918a5',14,1.7985829986948189736e+09,'{"attempt":2,"state":"SHUTTING_DOWN","reason":null,"fault":null}');
INSERT INTO "library_events" VALUES(24,'train.state','465b7f89b797a2c1e3d069913d7918a5',15,1.79858299872040152548e+09,'{"attempt":2,"state":"FINISHED","reason":null,"fault":null}');
INSERT INTO "library_events" VALUES(25,'train.progress','465b7f89b797a2c1e3d069913d7918a5',16,1.79858299872066974638e+09,'{"attempt":2,"goodput":0.04662759706141363,"productive_s":0.04952327299997705,"lost_s":0.023806420000255457,"elapsed_s":1.062102190999667,"steps":1,"step_s":{"0":0.013252255000224977},"longest_step_s":{"0":0.013252255000224977}}');
INSERT INTO "library_events" VALUES(26,'serve.replica','serve/shop',1798583001159037,1.79858300141566586488e+09,'{"application":"shop","deployment":"Price","replica":"Price#1","version":"0cee172858c2","state":"PENDING","node_id":null}');
INSERT INTO "library_events" VALUES(27,'serve.deployment','serve/shop',1798583001159038,1.79858300141566586488e+09,'{"application":"shop","deployment":"Price","status":"UPDATING","target":1,"version":"0cee172858c2","message":"A replica of ''Price'' is waiting for a node."}');
INSERT INTO "library_events" VALUES(28,'serve.application','serve/shop',1798583001159039,1.79858300141566586488e+09,'{"application":"shop","status":"DEPLOYING","version":"0cee172858c2","message":"A replica of ''Price'' is waiting for a node."}');
INSERT INTO "library_events" VALUES(29,'serve.replica','serve/shop',1798583001159040,1.79858300157063055041e+09,'{"application":"shop","deployment":"Price","replica":"Price#1","version":"0cee172858c2","state":"STARTING","node_id":"0000000000000001"}');
INSERT INTO "library_events" VALUES(30,'serve.replica','serve/shop',1798583001159041,1.79858300160041260722e+09,'{"application":"shop","deployment":"Price","replica":"Price#1","version":"0cee172858c2","state":"STANDBY","node_id":"0000000000000001"}');
INSERT INTO "library_events" VALUES(31,'serve.replica','serve/shop',1798583001159042,1.79858300160041260722e+09,'{"application":"shop","deployment":"Price","replica":"Price#1","version":"0cee172858c2","state":"RUNNING","node_id":"0000000000000001"}');
INSERT INTO "library_events" VALUES(32,'serve.deployment','serve/shop',1798583001159043,1.79858300160041260722e+09,'{"application":"shop","deployment":"Price","status":"HEALTHY","target":1,"version":"0cee172858c2","message":""}');
INSERT INTO "library_events" VALUES(33,'serve.application','serve/shop',1798583001159044,1.79858300160041260722e+09,'{"application":"shop","status":"RUNNING","version":"0cee172858c2","message":""}');
INSERT INTO "library_events" VALUES(34,'serve.replica','serve/shop',1798583001159045,1.79858300170815443991e+09,'{"application":"shop","deployment":"Price","replica":"Price#1","version":"0cee172858c2","state":"RETIRED","node_id":"0000000000000001"}');
INSERT INTO "library_events" VALUES(35,'serve.replica','serve/shop',1798583001159046,1.79858300170815443991e+09,'{"application":"shop","deployment":"Price","replica":"Price#1","version":"0cee172858c2","state":"STOPPING","node_id":"0000000000000001","message":"Its version is no longer wanted.","unhealthy":false}');
INSERT INTO "library_events" VALUES(36,'serve.deployment','serve/shop',1798583001159047,1.79858300170815443991e+09,'{"application":"shop","deployment":"Price","status":"DELETED","target":0,"version":"0cee172858c2","message":""}');
INSERT INTO "library_events" VALUES(37,'serve.application','serve/shop',1798583001159048,1.79858300170815443991e+09,'{"application":"shop","status":"DELETING","version":"0cee172858c2","message":""}');
INSERT INTO "library_events" VALUES(38,'serve.traffic','serve-traffic/37fc55ecb02c4715',0,1.79858300174295306205e+09,'{"requests":3,"errors":0,"running_s":0.005528,"durations":[[-411,1],[-404,1],[-265,1]],"start":1798583001.0,"step_s":1,"steps":1,"application":"shop","deployment":"Price","totals":{"errors":0,"requests":3}}');
INSERT INTO "library_events" VALUES(39,'serve.replica','serve/shop',1798583001159049,1.798583001782916069e+09,'{"application":"shop","deployment":"Price","replica":"Price#1","version":"0cee172858c2","state":"STOPPED","node_id":"0000000000000001"}');
INSERT INTO "library_events" VALUES(40,'serve.application','serve/shop',1798583001159050,1.798583001782916069e+09,'{"application":"shop","status":"DELETED","version":"0cee172858c2","message":""}');
INSERT INTO "library_events" VALUES(41,'serve.traffic','serve-traffic/adde80f4d59e43f9',0,1.79858300188664269447e+09,'{"queued_s":0.0,"most_queued":1,"turned_away":0,"start":1798583001.0,"step_s":1,"steps":1,"application":"shop","deployment":"Price","totals":{"turned_away":0}}');
CREATE TABLE logs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    worker_id, stream TEXT, "offset" INTEGER, at REAL, task_id, attempt_number INTEGER, data BLOB,
    UNIQUE (worker_id, stream, "offset")
);
INSERT INTO "logs" VALUES(1,3,'out',0,1.79858298801875185965e+09,2199023255555,0,X'7371756172696E67203220C2B20A');
INSERT INTO "logs" VALUES(2,4,'out',0,1.79858298805624747273e+09,2199023255556,0,X'7371756172696E67203320C2B20A');
INSERT INTO "logs" VALUES(3,5,'err',0,1.79858298812997674945e+09,2199023255564,0,X'64696E670A');
INSERT INTO "logs" VALUES(4,13,'err',0,1.79858300174450302117e+09,12094627905561,0,X'494E464F20323032362D31322D32392032323A32333A32312C3636352073686F705F507269636520507269636523312033366330363663372D333962372D346336622D613366622D383563363863373765343664202F202D2D20474554202F2032303020342E396D730A494E464F20323032362D31322D32392032323A32333A32312C3637322073686F705F507269636520507269636523312062383039653830612D656335622D346239622D613265612D383030306138326662336137202F202D2D20474554202F2032303020302E336D730A494E464F20323032362D31322D32392032323A32333A32312C3638382073686F705F507269636520507269636523312066313734666336372D343664642D346635362D616230372D623339353137323535393537202F202D2D20474554202F2032303020302E336D730A');
CREATE TABLE nodes (
    node_id PRIMARY KEY, at REAL, state TEXT, started_at REAL, node_ip TEXT, is_head_node INTEGER,
    resources_total TEXT, labels TEXT, message TEXT
) WITHOUT ROWID;
INSERT INTO "nodes" VALUES(1,1.79858300203623700137e+09,'DEAD',1.79858298793291068078e+09,'127.0.0.1',1,'{"CPU":2.0,"memory":25005101056.0,"node:127.0.0.1":1.0,"node:__internal_head__":1.0}','{"zone":"a","ray.io/node-id":"0000000000000001"}','The session was shut down.');
CREATE TABLE other_drops (kind TEXT PRIMARY KEY, total INTEGER) WITHOUT ROWID;
CREATE TABLE pending_reasons (definition_id PRIMARY KEY, at REAL, reason TEXT) WITHOUT ROWID;
CREATE TABLE placement_groups (
    placement_group_id PRIMARY KEY, at REAL, state TEXT, name TEXT, job_id, strategy TEXT,
    is_detached INTEGER, bundles TEXT, label_selectors TEXT, node_ids TEXT, pending_reason TEXT
) WITHOUT ROWID;
INSERT INTO "placement_groups" VALUES(2199023255585,1.79858299849303412435e+09,'REMOVED','train-7eb0b647-465b7f89b797a2c1e3d069913d7918a5',2,'PACK',0,'[{"CPU":1.0}]','[{}]','[null]',NULL);
INSERT INTO "placement_groups" VALUES(2199023255603,1.79858299869543480876e+09,'REMOVED','train-8794c97e-465b7f89b797a2c1e3d069913d7918a5',2,'PACK',0,'[{"CPU":1.0}]','[{}]','[null]',NULL);
CREATE TABLE session (
    engine TEXT, version TEXT, hostname TEXT, started_at REAL, updated_at REAL,
    state TEXT  -- RUNNING, ENDED, KILLED or INCOMPLETE
);
INSERT INTO "session" VALUES('embedded','0.1.0','host',1.79858298783846831322e+09,1.79858300203623700137e+09,'ENDED');
CREATE TABLE workers (
    worker_id PRIMARY KEY, at REAL, is_alive INTEGER, started_at REAL, node_id, job_id,
    pid INTEGER, exit_detail TEXT
) WITHOUT ROWID;
INSERT INTO "workers" VALUES(3,1.79858300197384738923e+09,0,1.7985829879581470489e+09,1,2,14918,'It was killed by SIGKILL: it was no longer needed');
INSERT INTO "workers" VALUES(4,1798583001.97946,0,1.7985829879581470489e+09,1,2,14920,'It was killed by SIGKILL: it was no longer needed');
INSERT INTO "workers" VALUES(5,1.79858298813753437993e+09,0,1.79858298809674239156e+09,1,2,14925,'It was killed by SIGKILL: The actor Till named ''till'' (000002000000000a) is dead: it was ended by kill().');
INSERT INTO "workers" VALUES(6,1.7985830020293693543e+09,0,1.79858299079793667795e+09,1,2,15145,'It was killed by SIGKILL: it was no longer needed');
INSERT INTO "workers" VALUES(7,1.79858300203210473055e+09,0,1.79858299082098722454e+09,1,2,15149,'It was killed by SIGKILL: it was no longer needed');
INSERT INTO "workers" VALUES(8,1.79858300203210473055e+09,0,1.79858299129074311259e+09,1,2,15152,'It was killed by SIGKILL: The actor SharingCoordinator named ''data-sharing'' (0000020000000016) is dead: the session ended, because the program that started it has ended.');
INSERT INTO "workers" VALUES(9,1.79858299848631787297e+09,0,1.79858299768752622599e+09,1,2,15202,'It was killed by SIGKILL.');
INSERT INTO "workers" VALUES(10,1.79858299871408176427e+09,0,1.798582998518863678e+09,1,2,15217,'It was killed by SIGKILL: The actor TrainWorker (0000020000000036) is dead: it was ended by kill().');
INSERT INTO "workers" VALUES(11,1.79858300198829841607e+09,0,1.7985829996171936989e+09,1,2,15295,'It was killed by SIGKILL: The actor ServeController named ''SERVE_CONTROLLER'' (0000020000000040) is dead: it was ended by kill().');
INSERT INTO "workers" VALUES(12,1.79858300197361254692e+09,0,1.79858300121615028374e+09,1,2,15309,'It was killed by SIGKILL: The actor ServeIngress named ''0000020000000040:ingress-940b81e0'' (00000b0000000003) is dead: it was ended by kill().');
INSERT INTO "workers" VALUES(13,1.79858300180287408827e+09,0,1.79858300148823070522e+09,1,2,15313,'It was killed by SIGKILL: The actor ServeReplica named ''0000020000000040:Price#1'' (00000b000000000f) is dead: it was ended by kill().');
CREATE INDEX unfinished ON attempts (state, definition_id) WHERE state != 'FINISHED';
CREATE INDEX logs_by_task ON logs (task_id) WHERE task_id IS NOT NULL;
CREATE INDEX library_events_by_kind ON library_events (kind, at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('logs',4);
INSERT INTO "sqlite_sequence" VALUES('library_events',41);
COMMIT;
